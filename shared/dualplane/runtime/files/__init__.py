"""Files that services keep, and the disks that they are on."""
