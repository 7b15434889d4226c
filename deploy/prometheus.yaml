global:
  scrape_interval: 5s

scrape_configs:
  - job_name: shoal
    authorization:
      credentials_file: /etc/prometheus/api-key
    dns_sd_configs:
      - {names: [router], type: A, port: 30000}
