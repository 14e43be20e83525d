"""Sends events to webhooks and MQTT brokers."""
