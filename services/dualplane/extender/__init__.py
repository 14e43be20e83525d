"""Offers the tenant and load rules to kube-scheduler."""
