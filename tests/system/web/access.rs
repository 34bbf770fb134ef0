//! Who sees what on the page, and that text stays text.

use super::{HTML, Scene};
use crate::rig::{Browser, Cluster, GATE, HOLD, Sandbox, assert_mentions, wait_until};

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
        let reads = ["/logs", "/output", "/scan"].map(|path| get(link, path, "").ends_with("200"));
        (get(link, "", "").contains("private-word"), reads.contains(&true))
    };
    let [own, others, admins] =
        [&owner, &other, &cluster.admin()].map(|user| user.mpictl("web").succeed());
    assert_eq!(
        [opens(&own), opens(&admins), opens(&others)],
        [(true, true), (true, true), (false, false)]
    );
    for path in ["/logs", "/output?after=1,0o5", "/scan?after=1,0o5,9"] {
        assert!(get(&own, path, "").ends_with("200"), "{path}");
    }
    assert_mentions(&get(&own, "/output?after=x", ""), &["no place", "404"]);
    // A filter must not let others guess at a command.
    let finds = |link| get(link, "/../../cluster?search=private-word", "").contains(&job);
    assert_eq!([&own, &others].map(|link| finds(link)), [true, false]);
    assert!(get(&own, "", "--header Host:rebound.example").ends_with("421"));
    assert!(get(&own, "", "--request POST").ends_with("405"));

    let brief = owner.mpictl("web --ttl 200ms").succeed();
    wait_until("the link to expire", || opens(&brief) == (false, false));
    assert_mentions(owner.mpictl("web --ttl 13h").finish().refusal(2), &["12h"]);
    cluster.admin().mpictl("user revoke u1").succeed();
    assert_eq!(opens(&own), (false, false));
}

#[test]
fn the_pane_is_emptied_and_says_why_when_there_is_nothing_to_show() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, cluster, admin }) = Scene::new(&sandbox) else { return };
    let job = admin.detach("--name private-name", HOLD);
    let link = admin.mpictl("web").succeed();
    let show = |choice: &str| browser.evaluate(&format!("location.hash = '{choice}'"));
    let open = |link: &str| {
        browser.visit(&format!("{}&job={job}", link.trim()));
        browser.wait_for_text("[0] ready");
    };
    let assert_emptied = |message: &str| {
        browser.wait_for_text(message);
        assert!(browser.texts("#logs .line").is_empty());
    };
    open(&link);
    show(&format!("job={job}&rank=7"));
    assert_emptied("This job has no rank 7.");
    for (unknown, message) in [("000000000000", "There is no job 000000000000"), (HTML, "<img/src")]
    {
        open(&link);
        show(&format!("job={unknown}"));
        assert_emptied(message);
        assert!(!browser.texts("#job").concat().contains("private-name"));
    }

    browser.visit(&format!("{}&job={job}", cluster.user("u2").mpictl("web").succeed().trim()));
    assert_emptied("Only they or an admin can see its command and output.");

    open(&link);
    let brief = admin.mpictl("web --ttl 1ms").succeed();
    browser.evaluate(&format!(
        "localStorage.setItem('mpictl-key', '{}')",
        brief.trim().split_once("key=").unwrap().1
    ));
    assert_emptied("The command and the output need a link");
    assert_mentions(&browser.wait_for_text("Your link has expired"), &[&job]);
    let all = browser.evaluate("[document.title, document.body.textContent, window.broken].join()");
    assert!(
        !all.to_string().contains("private-name") && !all.to_string().contains("sleep"),
        "{all}"
    );
    assert_eq!(browser.evaluate("document.images.length"), 0);
}
