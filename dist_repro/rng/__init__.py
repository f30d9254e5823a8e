"""Keys, the shuffle, and capturing and re-keying generators.

`derivations.py` has the key of each stream. On a stream `s`, a library takes `key(s, name)`, for the names "python",
"numpy", "torch", "tensorflow", "keras", "cv2" and "numba". A generator that a dataset holds takes
`key(s, "owned", its attribute path)`. How a key becomes a generator's state is frozen too:

    random, np.random.Generator     The key as a little-endian integer
    np.random, torch on the CPU     624 words of SHAKE128(key) as the whole state
    RandomState                     The key as 8 little-endian words
    OpenCV                          The key's low 31 bits. Its state cannot be read, so a save reseeds it from a draw.
    numba's random and np.random    The key's first and second half
    torch on an accelerator         The key's low 63 bits
    TensorFlow's eager ops          30 bits of the key as the global seed, and of key(key, n) as the nth op's seed
    TensorFlow's seed variables     64-bit words of SHAKE128(key + name), for the names "tf.random", "keras.random" and
                                    "tracked <name in state>"
    Keras's, on other backends      30 bits of key(key, "owned", name), and a count of 0
    An op in a tf.data pipeline     1 more than 30 bits of key(key, 0) and of key(key, 1)
    The `map` of `Batches`          The first two 32-bit words of the batch's key

OpenCV and numba are seeded at the next step, batch or worker after their import.
"""
