"""The typed graph that a method becomes, and the dtypes, sizes and shapes that its values have."""
