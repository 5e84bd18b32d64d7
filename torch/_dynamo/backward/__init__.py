"""
The Python side of compiled autograd, around the capture in compiled_autograd.py.

    backward() -> engine: look up, or fall back -> runtime: execute the program
                     | on a miss                       ^
                  capture -> graph: put it right -> plan: cut it into a program

The modules beside these four packages say whether a backward is compiled (scope), how it
is treated (policy), why a part of it is not compiled (reasons), and what was done (report).
"""
