"""The script of a rank of `muster.run`.

It is alone in its folder, which Python puts on `sys.path`, and it defines no name, because the classes and functions
of the caller's `__main__` are put here.
"""

if __name__ == "__main__":
    __import__("_muster_rank.function.call").function.call.main()
