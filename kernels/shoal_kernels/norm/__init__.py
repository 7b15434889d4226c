"""RMSNorm, alone or fused with the residual sum before it."""
