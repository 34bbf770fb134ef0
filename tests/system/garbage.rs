//! Malformed input at the test's own coordinator or on a rank's PMI socket hurts no other job.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::rig::programs::pmi_client;
use crate::rig::{Cluster, Sandbox, noise};

/// Runs `disturb` while another job is halfway through its wire-up, and checks that it finishes.
fn beside_another_job(disturb: impl FnOnce(&Cluster)) {
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 2);
    let steps = "init exchange=100 say=ready 0:await=go rounds=5 say=unhurt finalize";
    let mut bystander = cluster.admin().run("--nodes 2").arg(pmi_client()).words(steps).start();
    bystander.wait_for_output("ready", 2);
    disturb(&cluster);
    sandbox.write("go", "");
    assert_eq!(bystander.finish().success(), "ready\nready\nunhurt\nunhurt\n");
    sandbox.assert_nothing_left();
}

#[test]
fn garbage_on_the_grpc_port_hurts_no_job() {
    beside_another_job(|cluster| {
        let connect = || TcpStream::connect(cluster.address).unwrap();
        let silent: Vec<_> = (0..20).map(|_| connect()).collect();
        let samples: [&[u8]; 4] = [
            &noise(100_000),
            b"GET / HTTP/1.1\r\nHost: mpictl\r\n\r\n",
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            b"\x16\x03\x01\x02\x00half a TLS record",
        ];
        for sample in samples {
            let mut stream = connect();
            // The coordinator may hang up at any point, which is allowed.
            let _ = stream.write_all(sample).and_then(|()| stream.shutdown(Shutdown::Write));
            let mut reply = Vec::new();
            let _ = stream.read_to_end(&mut reply);
            assert!(reply.first().is_none_or(|kind| *kind == 0x15), "not a TLS alert: {reply:?}");
        }
        assert_eq!(cluster.admin().run("--nodes 2 echo new").succeed(), "new\nnew\n");
        drop(silent);
    });
}

#[test]
fn garbage_on_a_pmi_socket_ends_only_that_job() {
    beside_another_job(|cluster| {
        let client = cluster.admin();
        let samples =
            [noise(100_000), vec![b'x'; 4 << 20], [&b"cmd="[..], &[b'x'; 4 << 20]].concat()];
        for sample in samples {
            client.sandbox.write("garbage", sample);
            let script = "[ $MPICTL_RANK = 1 ] && cat garbage >&$PMI_FD; exec sleep 600";
            let outcome = client.run("--nodes 2 bash -c").arg(script).finish();
            assert_ne!(outcome.code, 0);
            outcome.ended().assert_blames(1, "");
            assert!(outcome.ended().message().contains("PMI"), "{}", outcome.stderr);
        }
    });
}
