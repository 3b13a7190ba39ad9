"""An event log through the production state machines and tables, with a made-up clock and no network."""
