"""What becomes of a config."""

import warnings

import rollbook


def stored_config(url, config, **options):
    """Records a run with `config`, and returns its stored config, its drops, and Rollbook's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = rollbook.init(url=url, config=config, **options)
        assert run.finish()
    stored = rollbook.open(url).run(run.id)
    return stored.config, stored.dropped, [str(w.message) for w in caught if w.category is rollbook.RollbookWarning]
