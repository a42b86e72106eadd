"""Where things are in the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS, EXAMPLES = ROOT / "tools", ROOT / "examples"
FIXTURES = ROOT / "test/auto_parallel/storage/fixtures"
