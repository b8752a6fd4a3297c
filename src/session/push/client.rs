//! Sends one request to the store, and judges its answer.

use std::time::Duration;

use ureq::Agent;
use ureq::http::{HeaderMap, StatusCode, header};

use super::queue::Outcome;
use crate::model::Nanos;
use crate::sys::http;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: u64 = 64 << 10;
const MAX_MESSAGE_LENGTH: usize = 200;

pub struct Client {
    agent: Agent,
    url: String,
    headers: HeaderMap,
}

impl Client {
    pub fn new(url: String, headers: HeaderMap) -> Self {
        // A redirect would take the headers, which hold the credentials, to another server.
        let config = http::client_config()
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("stalltop/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(REQUEST_TIMEOUT));
        Self { agent: config.build().into(), url, headers }
    }

    pub fn send(&self, body: &[u8]) -> Outcome {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let mut response = match request.send(body) {
            Ok(response) => response,
            Err(error) => return Outcome::Failed { reason: http::explain(&error), retry_after: None },
        };
        let status = response.status();
        let answer =
            response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec().unwrap_or_default();
        if status.is_success() {
            return Outcome::Accepted;
        }
        let reason = format!("it answered with HTTP {}", status.as_u16());
        if status.is_server_error()
            || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
        {
            let seconds = response
                .headers()
                .get(header::RETRY_AFTER)
                .and_then(|value| value.to_str().ok()?.parse().ok());
            return Outcome::Failed {
                reason,
                retry_after: seconds.map(|seconds| Nanos::from(Duration::from_secs(seconds))),
            };
        }
        // Only the answer to a bad request is shown. That to bad credentials could repeat them.
        let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
        Outcome::Refused(match answer["message"].as_str().filter(|_| status == StatusCode::BAD_REQUEST) {
            Some(message) => {
                format!("{reason}: {}", String::from_iter(message.chars().take(MAX_MESSAGE_LENGTH)))
            }
            None => reason,
        })
    }
}
