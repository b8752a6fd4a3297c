//! The HTTP client for the servers that the user names: those of debug files, and the store of profiles.

use std::sync::Arc;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// The system's certificate authorities, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`. A system that has none gets Mozilla's.
fn authorities() -> RootCerts {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        return RootCerts::WebPki;
    }
    found.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).into()
}

pub fn client_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "the other provider needs cmake to build")]
    let tls = TlsConfig::builder()
        .root_certs(authorities())
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder().tls_config(tls.build())
}

/// A server's host and port. The rest of its URL may hold a password.
pub fn host_of(url: &str) -> Option<String> {
    Some(url.parse::<Uri>().ok()?.authority()?.as_str().rsplit('@').next()?.into())
}

/// Why a request has failed, without its URL.
pub fn explain(error: &ureq::Error) -> String {
    let text = match error {
        ureq::Error::StatusCode(status) => format!("it answered with HTTP {status}"),
        ureq::Error::Io(error) => super::describe(error),
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => "its URL is not valid".into(),
        ureq::Error::Timeout(_) => "it did not answer in time".into(),
        other => other.to_string(),
    };
    if text.to_lowercase().contains("unknownissuer") {
        return "its certificate is from an unknown authority; name that one in SSL_CERT_FILE".into();
    }
    text
}
