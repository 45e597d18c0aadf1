FROM python:3.15-slim

# A Space runs as UID 1000, which needs a home directory for the model cache.
RUN useradd --create-home --uid 1000 user
COPY videocontrolnet-*.whl /wheels/
RUN pip install --no-cache-dir "$(ls /wheels/*.whl)[ui]"
USER user
WORKDIR /home/user

ENV TEMPLATE=demo
CMD ["sh", "-c", "exec videocontrolnet ui --template \"$TEMPLATE\" --host 0.0.0.0"]
