import sys

from decoding import BACKENDS

from benchmarks.published import adapters, decode

sys.exit(not all([decode.main(BACKENDS), adapters.main()]))
