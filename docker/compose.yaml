# A server and four workers: docker compose -f docker/compose.yaml up
services:
  server:
    image: gradwire
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
    # Only this project's containers and this host reach it. Otherwise, use --token-file and TLS.
    command: [--insecure]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9090:9090"]
    volumes: ["state:/state"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    # Time for the last checkpoint.
    stop_grace_period: 2m

  # Put your own training image here.
  worker:
    image: gradwire
    pull_policy: never
    entrypoint: [bash, -c, 'exec gradwire-worker server:50051 "$$HOSTNAME" 1 /dev/null']
    read_only: true
    healthcheck: { disable: true }
    depends_on: { server: { condition: service_healthy } }
    deploy: { replicas: 4 }

volumes:
  state:
