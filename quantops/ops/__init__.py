"""The operators as typed Python functions, and under the signatures of other libraries."""
