//! The page's pane of output.

use std::fs;

use serde_json::json;

use super::{HTML, Scene, gate, open, row};
use crate::rig::{Browser, Sandbox, assert_mentions, wait_for};

const IS_AT_BOTTOM: &str =
    "logs.scrollTop > 0 && logs.scrollTop + logs.clientHeight > logs.scrollHeight - 4";

#[test]
fn text_and_selection_stay_while_lines_arrive_and_another_job_opens_at_its_newest() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let other = admin.detach("", "seq -f other-%g 300");
    let script =
        format!("seq -f line-%g 200; {}; seq -f line-%g 201 5000; exec sleep 600", gate("go"));
    let job = admin.detach("", &script);
    open(&browser, &admin, &job);
    browser.wait_for_text("line-200");
    browser.wait_until(IS_AT_BOTTOM);
    browser.evaluate(
        "(lines => { lines[98].scrollIntoView(); getSelection().setBaseAndExtent(lines[99], 0, lines[101], 2) })\
         (logs.querySelectorAll('.line'))",
    );
    let seen = || {
        browser.evaluate("[`${getSelection()}`, getSelection().anchorNode.getBoundingClientRect().y - logs.getBoundingClientRect().y]")
    };
    let before = seen();
    assert_eq!(before[0], "[0] line-100\n[0] line-101\n[0] line-102");
    sandbox.write("go", "");
    browser.wait_for_text("line-5000");
    browser.wait_for_refresh();
    assert_eq!(seen(), before);
    assert_eq!(
        browser.texts("#logs .line"),
        Vec::from_iter((1..=5000).map(|it| format!("[0] line-{it}")))
    );

    browser.click(&row(&other));
    browser.wait_for_text("other-300");
    browser.wait_until(IS_AT_BOTTOM);
    browser.open_in_new_tab(&row(&job));
    browser.wait_for_text("line-5000");
    browser.wait_until(IS_AT_BOTTOM);
}

#[test]
fn a_line_is_whole_wherever_it_was_split_and_attempts_are_apart() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let script = format!(
        r#"[ $MPICTL_ATTEMPT = 2 ] && {{ echo second; exec sleep 600; }}
        printf 'value = 12'; {}; printf '34\nprice \342\202'; {}; printf '\254\nin \033[3'; {}
        printf '1mred\033[0m\033]0;title\007\033[2K.\r\n10%%\r100%%\nunfinished'; {}; exit 1"#,
        gate("a"),
        gate("b"),
        gate("c"),
        gate("d")
    );
    let job = admin.detach("--restarts 1 --restart-on any", &script);
    open(&browser, &admin, &job);
    for (shown, file) in
        [("[0] value = 12", "a"), ("[0] price", "b"), ("[0] in", "c"), ("[0] unfinished", "d")]
    {
        browser.wait_for_text(shown);
        sandbox.write(file, "");
    }
    let expected = [
        "Attempt 1",
        "[0] value = 1234",
        "[0] price €",
        "[0] in red.",
        "[0] 100%",
        "[0] unfinished",
        "Attempt 2",
        "[0] second",
    ];
    for reload in [false, true] {
        if reload {
            browser.visit("about:blank");
            open(&browser, &admin, &job);
        }
        for text in ["Attempt 1", "[0] second", "Attempt 2"] {
            browser.wait_for_text(text);
        }
        assert_eq!(browser.evaluate("logs.innerText"), expected.join("\n"));
        assert_eq!(browser.texts("#logs [data-colour='1']"), ["red"]);
    }
    let status = admin.status(&job);
    assert_mentions(&browser.wait_for_text("attempt 2"), &[status["notices"][0].as_str().unwrap()]);
}

#[test]
fn earlier_output_can_be_shown_searched_and_downloaded() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let script = r#"seq -f "%g of $MPICTL_RANK" 700; echo "Needle $TEXT"; seq -f %0100g 701 30000; printf 'end\377'"#;
    let job = admin.detach(&format!("-n 2 --env TEXT={HTML}"), script);
    admin.mpictl("wait").arg(&job).succeed();
    open(&browser, &admin, &job);
    browser.click("#grid [data-rank='1']");
    browser.wait_for_text("Output of rank 1");
    browser.wait_for_text("0030000\nend");
    let numbers = || {
        Vec::from_iter(browser.texts("#logs .line").iter().filter_map(|it| it.parse::<u32>().ok()))
    };
    let first = numbers()[0];
    browser.click("#earlier");
    let more = wait_for("earlier lines", || Some(numbers()).filter(|all| all[0] < first));
    assert_eq!(more, Vec::from_iter(more[0]..=30_000));

    browser.fill("#search", &format!("nEEDLE{}", Browser::ENTER));
    browser.wait_for_text("1 matching line");
    assert_eq!(browser.texts("#matches a"), [format!("[1] Needle {HTML}")]);
    browser.click("#matches a");
    browser.wait_until("logs.querySelector('.found')");
    assert_eq!(browser.texts("#logs .found"), [format!("Needle {HTML}")]);
    assert_mentions(&browser.wait_for_text("700 of 1\nNeedle"), &["Later output"]);
    assert_eq!(browser.evaluate("[window.broken, document.images.length].join()"), ",0");

    let downloads = json!({ "behavior": "allow", "downloadPath": sandbox.path("saved") });
    browser.devtools("Browser.setDownloadBehavior", downloads);
    let download = |name: &str| {
        browser.click("#download");
        // The browser may make the file empty before it moves the content there.
        wait_for(name, || {
            fs::read(sandbox.path("saved").join(name)).ok().filter(|it| !it.is_empty())
        })
    };
    let logs = |rank| admin.mpictl(&format!("logs {job} --rank {rank}")).finish().stdout;
    assert!(download(&format!("{job}.1.stdout.log")) == logs(1));
    browser.click(&row(&job));
    browser.wait_for_text("Output of all ranks");
    let heading = |rank| format!("==> attempt 1, rank {rank}, stdout <==\n").into_bytes();
    assert!(
        download(&format!("{job}.log"))
            == [heading(0), logs(0), b"\n".into(), heading(1), logs(1)].concat()
    );
}

#[test]
fn a_flood_keeps_the_pane_small_and_at_its_newest() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let job = admin
        .detach("", &format!("echo ready; {}; seq -f %060g 200000; exec sleep 600", gate("go")));
    open(&browser, &admin, &job);
    browser.wait_for_text("[0] ready");
    sandbox.write("go", "");
    browser.wait_for_text("0200000");
    browser.wait_until(IS_AT_BOTTOM);
    assert!(browser.texts("#logs .line").len() < 8000);
    browser.wait_for_text("Earlier output");
}

#[test]
fn earlier_output_of_a_live_job_stays_and_has_each_dropped_line_whole() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let steps = ["printf 'value = 12'", "echo 34; seq 2000", "seq 2001 2500", "seq 2501 4000"];
    let script: String = steps
        .iter()
        .enumerate()
        .map(|(number, step)| format!("{step}; {};", gate(&format!("go{number}"))))
        .collect();
    let job = admin.detach("", &script);
    open(&browser, &admin, &job);
    for (number, shown) in ["[0] value = 12", "[0] 2000", "[0] 2500"].into_iter().enumerate() {
        browser.wait_for_text(shown);
        sandbox.write(&format!("go{number}"), "");
    }
    browser.wait_for_text("[0] 4000");
    browser.click("#earlier");
    browser.wait_for_text("[0] value");
    browser.wait_for_refresh();
    let numbers = (1..=4000).map(|number| format!("[0] {number}"));
    assert_eq!(
        browser.texts("#logs .line"),
        Vec::from_iter(["[0] value = 1234".to_owned()].into_iter().chain(numbers))
    );
}
