//! Calls etcd. A call makes one try with a time limit. After a failure, the next call goes to the next member.

use std::fmt;
use std::io;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use mpictl_common::trust::{Address, ByteStream, tls};
use prost::Message;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tower::BoxError;

use super::EtcdConfig;
use super::messages::{Entries, Entry, Outcome, Range, Transaction};

const DEFAULT_PORT: u16 = 2379;
/// The most entries that are asked for at once, and the largest answer. A page that is too large is asked for again.
const PAGE_ENTRIES: i64 = 4096;
/// A page that takes too long is also asked for again, until it has only this many.
const FEW_ENTRIES: i64 = 64;
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// One member's client URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    address: Address,
    pub is_secure: bool,
}

/// A client with a connection of its own. A clone has none yet, so neither waits behind the other's calls.
pub struct Client {
    endpoints: Arc<[Endpoint]>,
    tls: Option<Arc<ClientConfig>>,
    prefix: Arc<str>,
    /// The index of the endpoint in use.
    current: usize,
    channel: Option<Channel>,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let parts = text.split_once("://").filter(|(scheme, _)| ["http", "https"].contains(scheme));
        let endpoint = parts.and_then(|(scheme, host)| {
            let address =
                Address::with_default_port(host.trim_end_matches('/'), DEFAULT_PORT).ok()?;
            Some(Self { address, is_secure: scheme == "https" })
        });
        endpoint.ok_or("write https://HOST:PORT")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "http{}://{}", if self.is_secure { "s" } else { "" }, self.address)
    }
}

impl Clone for Client {
    fn clone(&self) -> Self {
        let Self { endpoints, tls, prefix, current, .. } = self;
        Self {
            endpoints: endpoints.clone(),
            tls: tls.clone(),
            prefix: prefix.clone(),
            current: *current,
            channel: None,
        }
    }
}

impl Client {
    /// Reads the certificates. It does not connect yet.
    pub fn new(config: &EtcdConfig) -> Result<Self, String> {
        let (endpoints, prefix) =
            (config.endpoints.as_slice().into(), config.prefix.as_str().into());
        Ok(Self { endpoints, tls: tls_config(config)?, prefix, current: 0, channel: None })
    }

    /// Returns the whole key of one of this cluster's entries.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix.trim_end_matches('/'))
    }

    /// Makes one call. `method` is written `Service/Method`. The error's message names the member.
    pub async fn call<Answer: Message + Default + 'static>(
        &mut self,
        method: &str,
        message: impl Message + 'static,
        limit: Duration,
    ) -> Result<Answer, Status> {
        let answer = tokio::time::timeout(limit, self.try_call(method, message)).await;
        answer.unwrap_or_else(|_| Err(Status::unavailable("no answer in time"))).map_err(|status| {
            let cause =
                std::iter::successors(Some(&status as &dyn std::error::Error), |it| it.source())
                    .skip(1)
                    .last();
            let cause = cause.map_or(status.message().to_owned(), ToString::to_string);
            let message = format!("etcd at {}: {cause}", self.endpoints[self.current]);
            (self.channel, self.current) = (None, (self.current + 1) % self.endpoints.len());
            Status::new(status.code(), message)
        })
    }

    pub async fn transact(
        &mut self,
        transaction: Transaction,
        limit: Duration,
    ) -> Result<Outcome, Status> {
        self.call("KV/Txn", transaction, limit).await
    }

    /// Reads the first entry of a range.
    pub async fn first(&mut self, range: Range, limit: Duration) -> Result<Option<Entry>, Status> {
        Ok(self
            .call::<Entries>("KV/Range", Range { limit: 1, ..range }, limit)
            .await?
            .entries
            .pop())
    }

    /// Reads a range a page at a time, in order of key. Each page has the time `limit`.
    pub async fn read(&mut self, mut range: Range, limit: Duration) -> Result<Vec<Entry>, Status> {
        let mut all = Vec::new();
        range.limit = PAGE_ENTRIES;
        loop {
            let asked_at = Instant::now();
            match self.call::<Entries>("KV/Range", range.clone(), limit).await {
                Err(status) if status.code() == Code::OutOfRange && range.limit > 1 => {
                    range.limit /= 8
                }
                Err(_) if asked_at.elapsed() >= limit && range.limit > FEW_ENTRIES => {
                    range.limit /= 8
                }
                page => {
                    let Entries { entries, has_more } = page?;
                    all.extend(entries);
                    let Some(last) = all.last().filter(|_| has_more) else { return Ok(all) };
                    range.key = format!("{}\0", last.key);
                }
            }
        }
    }

    async fn try_call<Answer: Message + Default + 'static>(
        &mut self,
        method: &str,
        message: impl Message + 'static,
    ) -> Result<Answer, Status> {
        let broken = |error: tonic::transport::Error| Status::from_error(error.into());
        let channel = match self.channel.clone() {
            Some(channel) => channel,
            None => {
                let (endpoint, tls) = (self.endpoints[self.current].clone(), self.tls.clone());
                let connector = tower::service_fn(move |_| connect(endpoint.clone(), tls.clone()));
                let etcd = tonic::transport::Endpoint::from_static("http://etcd");
                let channel = etcd.connect_with_connector(connector);
                self.channel.insert(channel.await.map_err(broken)?).clone()
            }
        };
        let mut grpc = Grpc::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        grpc.ready().await.map_err(broken)?;
        let mut request = Request::new(message);
        // A member that is cut off from the others then fails at once.
        request
            .metadata_mut()
            .insert("hasleader", tonic::metadata::MetadataValue::from_static("true"));
        let path = PathAndQuery::try_from(format!("/etcdserverpb.{method}"))
            .map_err(|error| Status::internal(error.to_string()))?;
        Ok(grpc.unary(request, path, tonic_prost::ProstCodec::default()).await?.into_inner())
    }
}

async fn connect(
    endpoint: Endpoint,
    tls: Option<Arc<ClientConfig>>,
) -> io::Result<TokioIo<Box<dyn ByteStream>>> {
    let host = endpoint.address.names().next().unwrap_or_default().to_owned();
    let socket = tls::open_socket(&endpoint.address).await?;
    let Some(tls) = tls.filter(|_| endpoint.is_secure) else {
        return Ok(TokioIo::new(Box::new(socket)));
    };
    let name = ServerName::try_from(host).map_err(io::Error::other)?;
    Ok(TokioIo::new(Box::new(TlsConnector::from(tls).connect(name, socket).await?)))
}

/// Makes the settings for `https` endpoints. They allow TLS 1.2, since etcd 3.4 knows no later one.
fn tls_config(config: &EtcdConfig) -> Result<Option<Arc<ClientConfig>>, String> {
    let Some(ca) = &config.ca else { return Ok(None) };
    let certificates = |file| {
        let all = CertificateDer::pem_file_iter(file)?.collect::<Result<Vec<_>, _>>()?;
        if all.is_empty() { Err(BoxError::from("it holds no certificate in PEM")) } else { Ok(all) }
    };
    let in_file = |file| move |error: BoxError| format!("cannot use {file:?}: {error}");
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca).map_err(in_file(ca))?);
    let builder =
        ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?.with_root_certificates(roots);
    let mut tls = match &config.certificate {
        Some((file, key)) => {
            let chain = certificates(file).map_err(in_file(file))?;
            let with_key =
                || Ok(builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key)?)?);
            with_key().map_err(in_file(key))?
        }
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![tls::ALPN.to_vec()];
    Ok(Some(tls.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_needs_its_scheme_and_may_leave_out_its_port() {
        let shown = |text: &str| text.parse::<Endpoint>().ok().map(|it| it.to_string());
        assert_eq!(shown(" HTTPS://Etcd1/").unwrap(), "https://etcd1:2379");
        assert_eq!(shown("http://[::1]:9").unwrap(), "http://[::1]:9");
        assert_eq!(
            ["etcd1:2379", "unix://a", "https://", "https://a/b"].map(shown),
            [None, None, None, None]
        );
    }
}
