"""`muster data clean`: delete cached data, or a corpus's leftovers."""

from muster import formatting
from muster.cli.parser import Parser, whole
from muster.data.cache import clean, usage
from muster.display.console import notice

_DESCRIPTION = """\
Without a PREFIX, empty the cache. Everything in it can be rebuilt.
With a PREFIX, remove that corpus's interrupted builds and the indices that Megatron cached for it.
The corpus itself is deleted only with --delete. Whatever a running job builds or uses is left alone."""

_EXAMPLES = """\
  muster data clean --older-than 30 --dry-run
  muster data clean --delete web_text_document"""


def main(argv: list[str]) -> int:
    """Delete or list what the arguments select, and return the exit code."""
    parser = Parser("data clean", _DESCRIPTION, examples=_EXAMPLES)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="a corpus: its path without .bin or .idx")
    parser.add_argument(
        "--older-than",
        type=whole(0),
        default=0,
        metavar="DAYS",
        help="delete only cache entries that have not been used for this many days",
    )
    parser.add_argument("--delete", action="store_true", help="delete the named corpora themselves too")
    parser.add_argument("--dry-run", action="store_true", help="list what would be deleted, and delete nothing")
    options = parser.parse_intermixed_args(argv)
    if options.prefixes and options.older_than:
        parser.error("--older-than applies to the cache, and cannot be used with a PREFIX")
    if options.delete and not options.prefixes:
        parser.error("--delete needs the prefix of a corpus")
    if options.prefixes:
        named = [each for prefix in options.prefixes for each in clean.of_corpus(prefix, include_corpus=options.delete)]
        found = list(dict.fromkeys(named))
    else:
        found = clean.in_cache(options.older_than * 86400)
    for each in found:
        if each.busy:
            notice(f"leaving {each.path}, which a running job is building or using")
        elif options.dry_run:
            print(each.path)
        else:
            clean.remove(each.path)
    if not options.dry_run:
        usage.remove_ended()
    size = formatting.size(sum(each.size for each in found if not each.busy))
    kept = "; the corpus itself is deleted only with --delete" if options.prefixes and not options.delete else ""
    notice(f"{'would free' if options.dry_run else 'freed'} {size}{kept}")
    return 0
