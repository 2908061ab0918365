"""Value types that a result contains, and the materials derived from them."""
