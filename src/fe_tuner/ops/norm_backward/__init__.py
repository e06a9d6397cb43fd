"""The backward passes of group norm and batch norm, with the pointwise work before them."""
