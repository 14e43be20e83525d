"""The outputs service: sends events to webhooks and MQTT brokers."""
