"""The admin server and its client: health, metrics, the API, the dashboard and recordings."""
