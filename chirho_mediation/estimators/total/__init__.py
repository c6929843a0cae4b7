"""Total effects: by adjustment, the front door, the g-formula or the general formula."""
