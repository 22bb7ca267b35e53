"""Work that starts before it is needed. A compile is correct without any of it.

``moments.Warmup`` alone decides what starts when. The other modules call it, or do one part of the work.
"""
