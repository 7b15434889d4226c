"""From logits to tokens: penalties, bans, truncation and a Gumbel-max draw."""
