//! The web page, in a real browser and without one.

use crate::rig::{Browser, Cluster, GATE, Sandbox, assert_mentions, wait_until};

/// Text that would run a script if the page did not escape it.
const HTML: &str = "<img/src=x/onerror=window.broken=1></pre><script>window.broken=1</script>&amp;";

#[test]
fn the_page_shows_a_live_job_and_keeps_its_text_as_text() {
    let sandbox = Sandbox::new();
    let Some(browser) = Browser::open(&sandbox) else { return };
    let mut cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--web 0");
    cluster.add_agent("n1", "");
    let admin = cluster.admin();
    let script = format!(
        "echo \"said $MPICTL_RANK $TEXT\"; {GATE}; echo later; [ $MPICTL_RANK = 2 ] && exit 3; sleep 600"
    );
    let job = admin.detach(&format!("-n 4 --name {HTML} --env TEXT={HTML}"), &script);
    admin.wait_for_state(&job, "RUNNING");
    let link = admin.mpictl("web").arg(&job).succeed();

    browser.visit(link.split('#').next().unwrap());
    let public = browser.wait_for_text("STARTED 4");
    assert_mentions(&public, &[&job, "n1", "4 of 4", "mpictl web"]);
    assert!(!public.contains("said") && !public.contains("img"), "{public}");

    browser.visit(link.trim());
    assert_mentions(
        &browser.wait_for_text(&format!("[3] said 3 {HTML}")),
        &[&format!("{HTML} · {job}")],
    );
    assert_eq!(
        browser.evaluate(
            "[window.broken, document.images.length, location.hash.includes('key')].join()"
        ),
        ",0,false"
    );
    sandbox.write("go", "");
    assert_mentions(
        &browser.wait_for_text("Exit code 3: rank 2"),
        &["[2] later", "KILLED 3", "MiB"],
    );
    let colours = "new Set([...document.querySelectorAll('#grid i')].map(it => getComputedStyle(it).backgroundColor)).size";
    assert_eq!(browser.evaluate(colours), 2);
    browser.evaluate("document.querySelector('#grid [data-rank=\"1\"]').click()");
    assert!(!browser.wait_for_text("Output of rank 1").contains("[2]"));
}

#[test]
fn a_link_opens_only_its_makers_jobs_and_only_for_a_while() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--web 0");
    let (owner, other) = (cluster.user("u1"), cluster.user("u2"));
    let job = owner.detach("--queue-timeout 10m", "echo private-word");
    let get = |link: &str, path: &str, more: &str| {
        let (page, key) = link.trim().split_once("#key=").unwrap();
        let curl = sandbox
            .command("curl --silent --write-out %{http_code}")
            .words(more)
            .arg("--header")
            .arg(format!("Authorization: Bearer {key}"));
        curl.arg(format!("{page}api/jobs/{job}{path}")).succeed()
    };
    let opens = |link: &str| {
        (get(link, "", "").contains("private-word"), get(link, "/logs", "").ends_with("200"))
    };
    let [own, others, admins] =
        [&owner, &other, &cluster.admin()].map(|user| user.mpictl("web").succeed());
    assert_eq!(
        [opens(&own), opens(&admins), opens(&others)],
        [(true, true), (true, true), (false, false)]
    );
    assert!(get(&own, "", "--header Host:rebound.example").ends_with("421"));
    assert!(get(&own, "", "--request POST").ends_with("405"));

    let brief = owner.mpictl("web --ttl 200ms").succeed();
    wait_until("the link to expire", || opens(&brief) == (false, false));
    assert_mentions(owner.mpictl("web --ttl 13h").finish().refusal(2), &["12h"]);
    cluster.admin().mpictl("user revoke u1").succeed();
    assert_eq!(opens(&own), (false, false));
}
