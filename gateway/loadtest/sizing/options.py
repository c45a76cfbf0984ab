"""The flag that `knee` and `plan` share."""

import argparse


def share(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError("give a share such as 0.95 or 95%")
    return value


def add_share(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--share",
        type=share,
        default=default,
        help="how many of the requests must meet both targets (default: %(default)s)",
    )
