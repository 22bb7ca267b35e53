"""The state of one compilation, and what every hook needs: its builds, its futures and the store."""
