"""Which of latent attention's two forms a prefill chunk takes."""

from shoal_kernels.interface import LatentShape


def prefers_expanded(shape: LatentShape, query_length: int, kv_length: int) -> bool:
    """Compares one head's multiplications. Absorbing projects each query and expanding each key, at the same price,
    but an absorbed query meets each key at the latent's width."""
    pairs = query_length * (2 * kv_length - query_length + 1) // 2
    projection = shape.latent_dim * (shape.key_dim + shape.value_dim)
    absorbed = query_length * projection + pairs * 2 * shape.latent_dim
    expanded = kv_length * projection + pairs * (shape.key_dim + shape.value_dim)
    return expanded < absorbed
