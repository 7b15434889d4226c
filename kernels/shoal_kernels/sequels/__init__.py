"""Where a history's last tokens occurred before, for n-gram drafts."""
