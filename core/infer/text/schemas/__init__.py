"""Turns JSON schemas into grammars.

A `document` is read into `shapes`, each of one JSON type. These become `rules`, whose terminals come from `strings`
and `numbers`. No grammar can keep items distinct, so `distinct` does that while a reply is written.

The grammar may leave out some ways to write a value. It never allows a value that the schema does not.
"""
