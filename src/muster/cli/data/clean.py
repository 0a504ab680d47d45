"""`muster data clean`"""

from muster import words
from muster.cli.parser import Parser, notice, whole
from muster.data import upkeep

_DESCRIPTION = """\
Without a prefix, empty the cache, all of which can be made again. With one, remove what interrupted builds left beside
that corpus, and the indices that Megatron cached for it. Work that is under way is left alone."""


def main(argv: list[str]) -> int:
    parser = Parser("data clean", _DESCRIPTION, examples="  muster data clean --older-than 30 --dry-run")
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX")
    parser.add_argument("--older-than", type=whole(0), default=0, metavar="DAYS", help="in the cache: unused this long")
    parser.add_argument("--delete", action="store_true", help="delete the named corpora themselves too")
    parser.add_argument("--dry-run", action="store_true", help="list what would go, and remove nothing")
    options = parser.parse_intermixed_args(argv)
    if options.prefixes and options.older_than:
        parser.error("--older-than is for the cache, and takes no prefix")
    if options.prefixes:
        found = [each for prefix in options.prefixes for each in upkeep.of_corpus(prefix, itself=options.delete)]
    else:
        found = upkeep.in_cache(options.older_than * 86400)
    for each in found:
        if each.busy:
            notice(f"leaving {each.path}, which is being built")
        elif options.dry_run:
            print(each.path)
        else:
            upkeep.remove(each.path)
    size = words.size(sum(each.size for each in found if not each.busy))
    notice(f"would free {size}" if options.dry_run else f"freed {size}")
    return 0
