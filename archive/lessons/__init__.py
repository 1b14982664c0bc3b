"""Lessons that outlive a campaign: what was tried under which bottleneck, what it measured, and general advice."""

from archive.lessons.book import LessonBook, default_path
from archive.lessons.lesson import Lesson

__all__ = ["Lesson", "LessonBook", "default_path"]
