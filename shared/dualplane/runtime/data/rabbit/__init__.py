"""The data plane on RabbitMQ."""
