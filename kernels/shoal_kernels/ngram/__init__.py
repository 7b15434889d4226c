"""N-gram lookup, or prompt lookup: where a history's last tokens occurred before."""
