"""Which job runs next, and who decides what. It has no Ray and no clock, so tests can drive it."""
