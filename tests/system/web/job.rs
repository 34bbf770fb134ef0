//! What the page shows of one job and its ranks.

use super::{Scene, gate, open};
use crate::rig::{Browser, Sandbox, assert_mentions, programs, wait_until};

#[test]
fn a_large_failed_job_opens_at_the_failed_ranks_stderr_and_any_rank_can_be_reached() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let script = format!(
        "echo out-$MPICTL_RANK.; echo err-$MPICTL_RANK. >&2; [ $MPICTL_RANK = 417 ] || exec sleep 600; {}; echo last words >&2; exit 3",
        gate("go")
    );
    let job = admin.detach("-n 600 --oversubscribe", &script);
    wait_until("all ranks to write", || {
        admin.mpictl("logs --stderr").arg(&job).finish().stderr.lines().count() == 600
    });
    sandbox.write("go", "");
    admin.wait_for_state(&job, "ERROR_FINISHED");
    open(&browser, &admin, &job);
    assert_mentions(&browser.wait_for_text("Output of rank 417"), &["Exit code 3: rank 417"]);
    let lines = || browser.texts("#logs .line");
    browser.wait_until("logs.textContent");
    assert_eq!(lines(), ["err-417.", "last words"]);

    browser.fill("#rank", &format!("598{}", Browser::ENTER));
    browser.wait_for_text("err-598.");
    browser.evaluate("grid.focus()");
    browser.type_keys(Browser::RIGHT);
    browser.wait_for_text("err-599.");
    browser.evaluate("stream.focus()");
    browser.type_keys("stdo");
    browser.wait_for_text("out-599.");
    assert_eq!(lines(), ["out-599."]);
    browser.fill("#rank", &format!("all{}", Browser::ENTER));
    browser.wait_for_text("Left out here: 472 streams");
    browser.fill("#search", &format!("out-599{}", Browser::ENTER));
    browser.wait_for_text("1 matching line");
}

#[test]
fn the_page_says_what_status_does_of_a_barrier_and_keeps_a_commands_quoting() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let script = format!(
        "[ $MPICTL_RANK = 2 ] && exec sleep 600; exec {} init barrier",
        programs::pmi_client().display()
    );
    let job = admin.detach("-n 4", &script);
    open(&browser, &admin, &job);
    let barrier = "3 of 4 ranks are waiting for rank 2 on n1";
    let page = browser.wait_for_text(barrier);
    let status = admin.mpictl("status").arg(&job).succeed();
    assert_mentions(&status, &[barrier]);
    let is_steady = |label: &&str| !["State", "Usage", "Command"].contains(label);
    for (_, text) in status
        .lines()
        .take_while(|line| !line.is_empty())
        .filter_map(|it| it.split_once(' '))
        .filter(|(label, _)| is_steady(label))
    {
        assert_mentions(&page, &[text.trim()]);
    }
    assert_eq!(browser.texts("#command"), [format!("sh -c '{script}'")]);
}

#[test]
fn a_busy_rank_and_a_large_one_stand_out_in_the_grid_and_have_charts() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let script = "case $MPICTL_RANK in 1) while :; do :; done;; 2) x=$(head -c 30M /dev/zero | tr '\\0' x); sleep 600; :;; *) exec sleep 600;; esac";
    let job = admin.detach("-n 4", script);
    open(&browser, &admin, &job);
    browser.wait_for_text("STARTED 4");
    let shades = "[...grid.children].map(it => it.dataset.shade).join()";
    browser.evaluate("colouring.focus()");
    browser.type_keys("c");
    browser.wait_until(&format!("{shades} == '0,7,0,0'"));
    browser.evaluate("(colouring.value = 'memory', 0)");
    browser.wait_until(&format!("{shades} == '0,0,7,0'"));
    browser.click("#grid [data-rank='2']");
    browser.wait_until("charts.querySelectorAll('path.line').length == 4");
    let captions = || browser.texts("figcaption");
    wait_until("the rank's memory", || {
        captions()[3].contains("MiB") && captions()[2].ends_with(" 0 cores")
    });
    assert_mentions(
        &captions().concat(),
        &["CPU of the job", "Memory of the job", "Memory of rank 2"],
    );

    // The samples outlive the job.
    admin.mpictl("kill").arg(&job).succeed();
    browser.wait_for_text("Peak memory: 0");
    assert_eq!(captions().len(), 4);
}
