"""The cluster as a service sees it: its members, its stored records, and the orders that follow from them."""
