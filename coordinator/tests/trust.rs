//! Real handshakes against a coordinator on loopback: who gets in, and who may call what.

#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

use std::sync::Arc;
use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_common::transport::{self, DialError, Route, Transport};
use mpictl_common::trust::{Credentials, JoinToken, Key, certificate, enrol, tls};
use mpictl_coordinator::Coordinator;
use mpictl_coordinator::trust::Trust;
use mpictl_proto::v1::{self as pb, control_client, jobs_client, nodes_client, tokens_client};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;

const HOUR: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod rig {
    use super::*;

    pub fn serve(dir: Option<&std::path::Path>) -> Trust {
        let listener = Trust::listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        let trust = match dir {
            Some(dir) => {
                let database =
                    mpictl_coordinator::database::Database::open(&dir.join("state.db")).unwrap();
                let key = Key::load_or_create(&dir.join("ca.key")).unwrap();
                Trust::new(key, database, address, HOUR).unwrap()
            }
            None => Trust::ephemeral(address).unwrap(),
        };
        let (served, routes) =
            (trust.clone(), trust.add_services(Coordinator::in_memory().routes()));
        tokio::spawn(async move { served.serve(listener, routes).await });
        trust
    }

    pub async fn admin(trust: &Trust) -> Credentials {
        trust.admin_credentials("ada".parse().unwrap()).await.unwrap()
    }

    pub async fn token(trust: &Trust, user: Option<&str>, uses: u32) -> JoinToken {
        trust.create_token(user.map(|user| user.parse().unwrap()), uses, HOUR).await.unwrap()
    }

    pub async fn join(token: &JoinToken, node: Option<&str>) -> Result<Credentials, DialError> {
        enrol(token, &Key::generate().unwrap(), node.map(|node| node.parse().unwrap()).as_ref())
            .await
    }

    pub async fn connect(credentials: &Credentials) -> Result<Transport, DialError> {
        Ok(Route::Tls(Arc::new(credentials.clone())).connect().await?.transport)
    }

    pub fn refusal<T>(result: Result<T, DialError>) -> String {
        match result {
            Err(error @ (DialError::Refused { .. } | DialError::NameTaken { .. })) => {
                error.to_string()
            }
            Err(other) => panic!("not a refusal: {other}"),
            Ok(_) => panic!("accepted"),
        }
    }

    /// How a user's call, an admin's call and a node's call are each answered.
    pub async fn codes(transport: Transport) -> [Code; 4] {
        let code = |status: Option<tonic::Status>| status.map_or(Code::Ok, |status| status.code());
        let token = pb::CreateTokenRequest { user: None, uses: 1, ttl_ms: 1000, admin: false };
        let hello = pb::FromNode {
            message: Some(pb::from_node::Message::Hello(Default::default())),
            number: 0,
        };
        [
            code(
                jobs_client::JobsClient::new(transport.clone())
                    .list(pb::ListRequest::default())
                    .await
                    .err(),
            ),
            code(
                nodes_client::NodesClient::new(transport.clone())
                    .list(pb::ListNodesRequest {})
                    .await
                    .err(),
            ),
            code(tokens_client::TokensClient::new(transport.clone()).create(token).await.err()),
            code(
                control_client::ControlClient::new(transport)
                    .link(tokio_stream::once(hello))
                    .await
                    .err(),
            ),
        ]
    }

    pub async fn socket(credentials: &Credentials) -> TcpStream {
        TcpStream::connect(credentials.address().to_string()).await.unwrap()
    }

    pub async fn without_certificate(credentials: &Credentials) -> Transport {
        let connector =
            tokio_rustls::TlsConnector::from(tls::client_config(credentials.pin(), None).unwrap());
        let stream = connector
            .connect(certificate::SERVER_NAME.try_into().unwrap(), socket(credentials).await);
        let mut stream = Some(hyper_util::rt::TokioIo::new(stream.await.unwrap()));
        let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("used up")));
        let endpoint = tonic::transport::Endpoint::from_static("http://coordinator");
        transport::boxed(endpoint.connect_with_connector(once).await.unwrap())
    }
}
use rig::*;

#[tokio::test]
async fn each_role_reaches_only_its_own_calls() {
    use Code::{Ok, PermissionDenied as No, Unauthenticated};
    let trust = serve(None);
    let user = join(&token(&trust, Some("bo"), 1).await, None).await.unwrap();
    let node = join(&token(&trust, None, 1).await, Some("n1")).await.unwrap();
    assert_eq!(user.identity(), Identity::User("bo".parse().unwrap()));
    assert_eq!(codes(connect(&admin(&trust).await).await.unwrap()).await, [Ok, Ok, Ok, No]);
    assert_eq!(codes(connect(&user).await.unwrap()).await, [Ok, Ok, No, No]);
    assert_eq!(codes(connect(&node).await.unwrap()).await, [No, No, No, Ok]);
    assert_eq!(codes(without_certificate(&user).await).await, [Unauthenticated; 4]);
}

#[tokio::test]
async fn another_ca_is_refused_in_both_directions() {
    let (ours, theirs) = (serve(None), serve(None));
    let (member, stranger) = (admin(&ours).await, admin(&theirs).await);
    let (ca, certificate) = (member.ca_pem().to_owned(), stranger.certificate_pem());
    let forged =
        Credentials::new(member.address().clone(), ca, certificate, stranger.key().clone())
            .unwrap();
    assert!(refusal(connect(&forged).await).contains("does not accept our certificate"));
    assert!(
        refusal(connect(&stranger.at(member.address().clone())).await)
            .contains("not the pinned one")
    );

    let real = token(&ours, None, 1).await;
    let wrong_pin =
        JoinToken::new(real.address().clone(), admin(&theirs).await.pin(), *real.secret());
    assert!(refusal(join(&wrong_pin, Some("n1")).await).contains("not the pinned one"));
    join(&real, Some("n1")).await.expect("the secret was never sent, so its one use is left");
}

#[tokio::test]
async fn a_member_cannot_pose_as_the_coordinator() {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let trust = serve(None);
    let node = join(&token(&trust, None, 1).await, Some(certificate::SERVER_NAME)).await.unwrap();
    let chain = [&*node.certificate_pem(), node.ca_pem()]
        .map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap());
    let config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(tls::VERSIONS);
    let config = config
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain.into(), node.key().expose_der())
        .unwrap();
    let listener = Trust::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let victim =
        admin(&trust).await.at(listener.local_addr().unwrap().to_string().parse().unwrap());
    tokio::spawn(async move {
        tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(listener.accept().await?.0).await
    });
    assert!(refusal(connect(&victim).await).contains("not that of this cluster's coordinator"));
}

#[tokio::test]
async fn a_token_is_bounded_and_a_retry_is_free() {
    let trust = serve(None);
    let (once, key, name) =
        (token(&trust, None, 1).await, Key::generate().unwrap(), "n1".parse().unwrap());
    assert!(refusal(join(&once, None).await).contains("node token"));
    for _ in 0..2 {
        enrol(&once, &key, Some(&name)).await.unwrap();
    }
    assert!(refusal(join(&once, Some("n2")).await).contains("spent"));
    assert!(refusal(enrol(&once, &key, Some(&"n2".parse().unwrap())).await).contains("spent"));
    let expired = trust.create_token(None, 1, Duration::ZERO).await.unwrap();
    assert!(refusal(join(&expired, Some("n3")).await).contains("expired"));
    let unknown = JoinToken::new(once.address().clone(), once.pin(), [7; 16]);
    assert!(refusal(join(&unknown, Some("n3")).await).contains("does not know"));
    assert!(
        refusal(join(&token(&trust, Some("bo"), 1).await, Some("n3")).await).contains("user token")
    );
}

#[tokio::test]
async fn a_node_name_belongs_to_one_key_across_restarts() {
    let dir = tempfile::tempdir().unwrap();
    let before = serve(Some(dir.path()));
    let old_token = token(&before, None, 2).await;
    let first = join(&old_token, Some("n1")).await.unwrap();

    let trust = serve(Some(dir.path()));
    let address = admin(&trust).await.address().clone();
    let (first, token) =
        (first.at(address.clone()), JoinToken::new(address, old_token.pin(), *old_token.secret()));
    assert!(refusal(join(&token, Some("n1")).await).contains("bound to another key"));
    trust.unbind(&"n1".parse().unwrap()).await.unwrap();
    assert_eq!(codes(connect(&first).await.unwrap()).await[3], Code::Ok);
    assert!(refusal(join(&token, Some("n1")).await).contains("bound to another key"));
    trust.unbind(&"n1".parse().unwrap()).await.unwrap();
    join(&token, Some("n1")).await.expect("refusals spent no use");
    assert!(refusal(connect(&first).await).contains("bound to another key"));
}

#[tokio::test]
async fn garbage_and_stalled_handshakes_keep_nobody_out() {
    let member = admin(&serve(None)).await;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let mut stalled = Vec::new();
    // More than the coordinator has room for.
    for _ in 0..4200 {
        stalled.push(socket(&member).await);
    }
    let mut garbage = socket(&member).await;
    garbage.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let mut answer = Vec::new();
    let _ = garbage.read_to_end(&mut answer).await;
    assert!(answer.len() <= 7, "at most a TLS alert: {answer:?}");
    assert_eq!(codes(connect(&member).await.unwrap()).await[0], Code::Ok);
}

#[test]
fn the_build_does_not_gather_cpu_jitter() {
    assert!(
        aws_lc_rs::try_fips_cpu_jitter_entropy().is_err(),
        "build with AWS_LC_SYS_NO_JITTER_ENTROPY=1"
    );
}

#[tokio::test]
async fn freeing_a_name_closes_the_connections_of_its_old_key() {
    let trust = serve(None);
    let (token, key) = (token(&trust, None, 1).await, Key::generate().unwrap());
    let name = "n1".parse().unwrap();
    let node = enrol(&token, &key, Some(&name)).await.unwrap();
    let old = connect(&node).await.unwrap();
    enrol(&token, &key, Some(&name)).await.unwrap();
    assert_eq!(codes(old.clone()).await[3], Code::Ok, "a repeated enrolment disturbs nothing");
    trust.unbind(&name).await.unwrap();
    assert_eq!(codes(old).await, [Code::Unavailable; 4]);
    assert_eq!(codes(connect(&node).await.unwrap()).await[3], Code::Ok);
}

#[tokio::test]
async fn an_expired_certificate_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let member = admin(&serve(Some(dir.path()))).await;
    let ca_key = Key::load_or_create(&dir.path().join("ca.key")).unwrap();
    let issuer = rcgen::Issuer::from_ca_cert_pem(member.ca_pem(), ca_key.pair()).unwrap();
    let until = |year| {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = certificate::subject(&member.identity());
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let pem = params.signed_by(member.key().pair(), &issuer).unwrap().pem();
        Credentials::new(
            member.address().clone(),
            member.ca_pem().into(),
            pem,
            member.key().clone(),
        )
    };
    connect(&until(3000).unwrap()).await.unwrap();
    assert!(refusal(connect(&until(2020).unwrap()).await).contains("has expired"));
}

#[tokio::test]
async fn tls_1_2_is_refused() {
    let hello = [
        &[22, 3, 1, 0, 55, 1, 0, 0, 51, 3, 3][..], // A ClientHello of version 1.2,
        &[7; 32],
        &[0, 0, 2, 0xc0, 0x2b, 1, 0], // with one of that version's suites,
        &[0, 8, 0, 13, 0, 4, 0, 2, 8, 7], // which accepts Ed25519 signatures.
    ];
    let mut socket = socket(&admin(&serve(None)).await).await;
    socket.write_all(&hello.concat()).await.unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert!(matches!(answer[..], [21, .., 2, 70]), "not the alert protocol_version: {answer:?}");
}

#[tokio::test]
async fn dialling_tries_each_address_and_names_the_cause() {
    let member = admin(&serve(None)).await;
    let at = |address: String| member.clone().at(address.parse().unwrap());
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap();
    // The empty label makes the resolver fail without asking a server.
    for (address, expected) in [("a..b".into(), "DNS"), (closed.to_string(), "connection refused")]
    {
        match connect(&at(address)).await.err() {
            Some(DialError::Unreachable { cause, .. }) => {
                assert!(cause.contains(expected), "{cause}")
            }
            other => panic!("{other:?}"),
        }
    }
    let silent = Trust::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let several = format!("{closed},{},{}", silent.local_addr().unwrap(), member.address());
    assert_eq!(codes(connect(&at(several)).await.unwrap()).await[0], Code::Ok);
}

#[tokio::test]
async fn the_directory_records_keys_and_creators_but_no_secret() {
    let dir = tempfile::tempdir().unwrap();
    let trust = serve(Some(dir.path()));
    let (first, _second) = (admin(&trust).await, admin(&trust).await);
    let request = pb::CreateTokenRequest { user: None, uses: 2, ttl_ms: 3_600_000, admin: false };
    let mut client = tokens_client::TokensClient::new(connect(&first).await.unwrap());
    let token: JoinToken =
        client.create(request).await.unwrap().into_inner().token.parse().unwrap();
    let node = join(&token, Some("n1")).await.unwrap();

    let db = rusqlite::Connection::open(dir.path().join("state.db")).unwrap();
    let query = "SELECT length(id), creator, uses, uses_left, (SELECT count(*) FROM principals),
        (SELECT key FROM principals WHERE role = 'node') FROM tokens";
    let row = db.query_row(query, [], |row| <(u8, String, u8, u8, u8, [u8; 32])>::try_from(row));
    assert_eq!(row.unwrap(), (12, "ada".into(), 2, 1, 3, node.key().hash().0));
    for file in std::fs::read_dir(dir.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(memchr::memmem::find(&bytes, token.secret()).is_none());
    }
}

#[tokio::test]
async fn a_profile_survives_an_editor_and_its_errors_hide_the_key() {
    use std::os::unix::fs::MetadataExt;
    let (dir, trust) = (tempfile::tempdir().unwrap(), serve(None));
    let (path, member) = (dir.path().join("new/profile.toml"), admin(&trust).await);
    member.save(&path).unwrap();
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
    let text = std::fs::read_to_string(&path).unwrap();
    let load = |text: String| {
        std::fs::write(&path, text).unwrap();
        Credentials::load(&path)
    };
    let edited = load(format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(codes(connect(&edited).await.unwrap()).await[0], Code::Ok);

    let key = member.key().expose_pem();
    let error = load(text.replace("key = \"\"\"", "key = \"\"")).unwrap_err().to_string();
    assert!(error.contains("profile.toml") && error.contains("line "), "{error}");
    assert!(!error.contains(&key.lines().nth(1).unwrap()[24..40]), "{error}");
    let swapped = load(text.replace(&key, &admin(&trust).await.key().expose_pem())).unwrap_err();
    assert!(swapped.to_string().contains("does not belong"), "{swapped}");
}
