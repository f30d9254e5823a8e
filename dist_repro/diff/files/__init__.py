"""Reads other programs' files into values that can be compared. It needs no framework, and runs no code of theirs.

Values are compared bit for bit. These do not count: a tensor's device, strides and `requires_grad`, whether it is a
`Parameter`, whether a conjugation or negation has been carried out yet, whether a sparse tensor is coalesced, an
array's layout and byte order, and the order of a set, a `dict` or a `state_dict`. The order of any other `OrderedDict`
counts, and so does that of a pickled module's children.
"""
