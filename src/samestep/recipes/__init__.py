"""The recipes. Each uses the public API alone, as any user's task would."""
