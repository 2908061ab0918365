"""Arrays that are spread over a room, whose elements are too far apart to form beams."""
