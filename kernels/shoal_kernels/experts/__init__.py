"""Mixture of experts: choosing the experts, and running them."""
