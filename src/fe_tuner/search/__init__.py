"""Which candidate to try next, and which one wins: plain logic over a Bench."""
