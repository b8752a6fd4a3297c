//! A URL to send load to, checked and resolved before anything starts.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Result, anyhow, bail};
use hyper::Uri;
use hyper::header::HeaderValue;

use crate::target::redact;

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) host: HeaderValue,
    pub(super) path: Uri,
    /// With secrets redacted.
    pub shown: String,
}

impl Endpoint {
    pub fn resolve(url: &str) -> Result<Self> {
        let shown = redact::text(url);
        let refuse =
            |why: &str| anyhow!("cannot load {shown}: {why}; give a URL such as http://127.0.0.1:8080/");
        let uri: Uri = url.parse().map_err(|_| refuse("it is not a URL"))?;
        let (Some("http"), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(refuse("it does not start with http://"));
        };
        if authority.as_str().contains('@') {
            return Err(refuse("a user name in the URL is not supported"));
        }
        let port = match authority.as_str().strip_prefix(authority.host()).unwrap_or_default() {
            "" => 80,
            _ => authority.port_u16().ok_or_else(|| refuse("its port is not a number up to 65535"))?,
        };
        let name = authority.host().trim_matches(['[', ']']);
        let addresses: Vec<_> = (name, port).to_socket_addrs().into_iter().flatten().collect();
        if addresses.is_empty() {
            bail!("cannot load {shown}: {name} has no address; check the host name");
        }
        let path =
            format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default());
        Ok(Self { addresses, host: authority.as_str().parse()?, path: path.parse()?, shown })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_an_address_a_host_and_a_path() {
        let endpoint = Endpoint::resolve("http://[::1]:81?token=abc").unwrap();
        assert_eq!(endpoint.addresses, ["[::1]:81".parse().unwrap()]);
        assert_eq!(
            (endpoint.host.to_str().unwrap(), &*endpoint.path.to_string()),
            ("[::1]:81", "/?token=abc")
        );
        assert_eq!(endpoint.shown, "http://[::1]:81?token=***");
    }

    #[test]
    fn anything_but_plain_http_is_refused() {
        for url in
            ["127.0.0.1:80", "https://127.0.0.1/", "http://127.0.0.1:99999/", "http://a:b@127.0.0.1/", "a b"]
        {
            assert!(Endpoint::resolve(url).unwrap_err().to_string().contains("give a URL such as"), "{url}");
        }
    }
}
