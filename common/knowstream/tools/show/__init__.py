"""`ks.show`: one analysis of one prompt, drawn on its tokens. docs/show.md is the manual."""
