//! Every gRPC method of a standing coordinator, called by every role over real TLS.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use mpictl_common::transport::{self, Route, Transport};
use mpictl_common::trust::{Credentials, Key, certificate, enrol, tls};
use mpictl_common::units::Size;
use mpictl_coordinator::streams::LogCaps;
use mpictl_coordinator::{StandingSettings, standing};
use mpictl_proto::v1::CreateTokenRequest;
use mpictl_proto::v1::tokens_client::TokensClient;
use prost::Message;
use tonic::Code;

const HOUR: Duration = Duration::from_secs(3600);

const ANYONE: &[&str] = &["stranger", "node", "user", "admin"];
const MEMBERS: &[&str] = &["node", "user", "admin"];
const USERS: &[&str] = &["user", "admin"];
const ADMINS: &[&str] = &["admin"];
const NODES: &[&str] = &["node"];

const METHODS: &[(&str, &[&str])] = &[
    ("grpc.health.v1.Health/Check", ANYONE),
    ("grpc.health.v1.Health/Watch", ANYONE),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", MEMBERS),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", MEMBERS),
    ("mpictl.v1.Backups/Take", ADMINS),
    ("mpictl.v1.Certificates/Renew", MEMBERS),
    ("mpictl.v1.Control/Link", NODES),
    ("mpictl.v1.Control/Urgent", NODES),
    ("mpictl.v1.Enrolment/Enrol", ANYONE),
    ("mpictl.v1.Exec/Run", USERS),
    ("mpictl.v1.Exec/Serve", NODES),
    ("mpictl.v1.Files/Collect", USERS),
    ("mpictl.v1.Files/Exchange", NODES),
    ("mpictl.v1.Files/Missing", USERS),
    ("mpictl.v1.Files/Put", USERS),
    ("mpictl.v1.Files/PutGroup", USERS),
    ("mpictl.v1.Files/Supply", USERS),
    ("mpictl.v1.Jobs/Attach", USERS),
    ("mpictl.v1.Jobs/Detach", USERS),
    ("mpictl.v1.Jobs/Get", USERS),
    ("mpictl.v1.Jobs/GetPages", USERS),
    ("mpictl.v1.Jobs/Kill", USERS),
    ("mpictl.v1.Jobs/List", USERS),
    ("mpictl.v1.Jobs/ListPages", USERS),
    ("mpictl.v1.Jobs/Plan", USERS),
    ("mpictl.v1.Jobs/SetPriority", USERS),
    ("mpictl.v1.Jobs/Signal", USERS),
    ("mpictl.v1.Jobs/Stacks", USERS),
    ("mpictl.v1.Jobs/Submit", USERS),
    ("mpictl.v1.Jobs/TakeOver", USERS),
    ("mpictl.v1.Jobs/Usage", USERS),
    ("mpictl.v1.Jobs/Watch", USERS),
    ("mpictl.v1.Nodes/Drain", ADMINS),
    ("mpictl.v1.Nodes/List", USERS),
    ("mpictl.v1.Nodes/ListPages", USERS),
    ("mpictl.v1.Nodes/Remove", ADMINS),
    ("mpictl.v1.Pages/Link", USERS),
    ("mpictl.v1.Streams/Logs", USERS),
    ("mpictl.v1.Streams/Terminal", USERS),
    ("mpictl.v1.Streams/Upload", NODES),
    ("mpictl.v1.Tokens/Create", ADMINS),
    ("mpictl.v1.Tokens/List", ADMINS),
    ("mpictl.v1.Tokens/ListPages", ADMINS),
    ("mpictl.v1.Tokens/Revoke", ADMINS),
    ("mpictl.v1.Users/List", ADMINS),
    ("mpictl.v1.Users/ListPages", ADMINS),
    ("mpictl.v1.Users/Revoke", ADMINS),
];

#[test]
fn every_method_has_a_row() {
    let mut declared = BTreeSet::new();
    let reflection = [
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    for set in [mpictl_proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET]
        .into_iter()
        .chain(reflection)
    {
        for file in prost_types::FileDescriptorSet::decode(set).unwrap().file {
            for service in &file.service {
                declared.extend(service.method.iter().map(|method| {
                    format!("{}.{}/{}", file.package(), service.name(), method.name())
                }));
            }
        }
    }
    assert_eq!(declared, METHODS.iter().map(|(method, _)| method.to_string()).collect());
}

/// An empty message is enough, since each call checks its caller before anything else.
#[tokio::test]
async fn each_role_gets_through_to_its_own_methods_and_no_others() {
    let dir = tempfile::tempdir().unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let admin = start(dir.path(), address).await;
    let callers = [
        ("stranger", stranger(&admin, address).await),
        ("node", member(&admin, None).await),
        ("user", member(&admin, Some("u1")).await),
        ("admin", connect(admin).await),
    ];
    for (method, allowed) in METHODS {
        for (role, transport) in &callers {
            let mut client = tonic::client::Grpc::new(transport.clone());
            client.ready().await.unwrap();
            let (request, codec) = (
                tonic::Request::new(tokio_stream::once(())),
                tonic_prost::ProstCodec::<(), ()>::default(),
            );
            let code = client
                .streaming(request, format!("/{method}").parse().unwrap(), codec)
                .await
                .map_or_else(|it| it.code(), |_| Code::Ok);
            match (allowed.contains(role), *role) {
                (true, _) => assert!(
                    ![Code::Unauthenticated, Code::PermissionDenied, Code::Unimplemented]
                        .contains(&code),
                    "{role} {method}: {code}"
                ),
                (false, "stranger") => assert_eq!(code, Code::Unauthenticated, "{method}"),
                (false, _) => assert_eq!(code, Code::PermissionDenied, "{role} {method}"),
            }
        }
    }
}

async fn start(dir: &std::path::Path, listen: SocketAddr) -> Credentials {
    let log_caps = LogCaps { per_rank: Size(1 << 20), total: Size(1 << 20) };
    let config = standing::Config {
        etcd: None,
        restore: None,
        shared_dir: None,
        state_dir: dir.join("state"),
        listen,
        advertise: None,
        admin: "root".parse().unwrap(),
        accept_lost_state: false,
        settings: StandingSettings {
            node_timeout: HOUR,
            orphan_timeout: HOUR,
            keep_jobs: HOUR,
            log_caps,
            caps: mpictl_coordinator::cluster::Caps::DEFAULT,
            cache_size: Size(1 << 20),
        },
        certificate_life: HOUR,
        policy: None,
        web: None,
        metrics: None,
    };
    let server = std::thread::spawn(|| {
        let serve = standing::serve(config, async |_| std::future::pending().await);
        tokio::runtime::Runtime::new().unwrap().block_on(serve).is_ok()
    });
    loop {
        match Credentials::load(&dir.join("state/admin.toml")) {
            Ok(admin) => return admin,
            Err(error) => assert!(!server.is_finished(), "{error}"),
        }
        tokio::task::yield_now().await;
    }
}

async fn connect(credentials: Credentials) -> Transport {
    Route::Tls(credentials.into()).connect().await.unwrap().transport
}

async fn member(admin: &Credentials, user: Option<&str>) -> Transport {
    let request =
        CreateTokenRequest { user: user.map(Into::into), uses: 1, ttl_ms: 3_600_000, admin: false };
    let token = TokensClient::new(connect(admin.clone()).await)
        .create(request)
        .await
        .unwrap()
        .into_inner()
        .token;
    let node = user.is_none().then(|| "n1".parse().unwrap());
    connect(enrol(&token.parse().unwrap(), &Key::generate().unwrap(), node.as_ref()).await.unwrap())
        .await
}

async fn stranger(admin: &Credentials, address: SocketAddr) -> Transport {
    let connector =
        tokio_rustls::TlsConnector::from(tls::client_config(admin.pin(), None).unwrap());
    let dial = tower::service_fn(move |_| {
        let connector = connector.clone();
        async move {
            let socket = tokio::net::TcpStream::connect(address).await?;
            connector
                .connect(certificate::SERVER_NAME.try_into().unwrap(), socket)
                .await
                .map(TokioIo::new)
        }
    });
    transport::boxed(
        tonic::transport::Endpoint::from_static("http://coordinator")
            .connect_with_connector(dial)
            .await
            .unwrap(),
    )
}
