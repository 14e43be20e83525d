"""The cluster as a service sees it: its members, its stored records, and the updates that follow from them."""
