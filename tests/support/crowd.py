"""Follows one life among 200 agents whose ids return, in a browser and as a person would."""

import rollbook

AGENTS, STEPS, GAMMA = 200, 260, 0.5


def lifespan(number):
    return 40 + number


def record_crowd(url):
    """Agent `n` lives for `lifespan(n)` steps, is away for one, and returns. At step `t` it observes `1000 n + t`.

    It acts `t`, earns the number of its life, counted from 1, and has a value of `n`.
    """
    names = {number: f"prey_{number}" for number in range(AGENTS)}
    with rollbook.init("crowd", id="crowd", url=url, config={"gamma": GAMMA}) as run:
        recorder = run.agent_recorder()
        recorder.reset({name: 1000 * number for number, name in names.items()})
        for t in range(STEPS):
            ages = {number: divmod(t, lifespan(number) + 1) for number in names}
            living = {number: age for number, age in ages.items() if age[1] < lifespan(number)}
            recorder.attach(value={names[number]: float(number) for number in living})
            recorder.step(
                {names[number]: t for number in living},
                {name: 1000 * number + t + 1 for number, name in names.items()},
                {names[number]: life + 1.0 for number, (life, _) in living.items()},
                {names[number]: age == lifespan(number) - 1 for number, (_, age) in living.items()},
            )


def follow_one_life(page, expect, grpc_url, http_url):
    """It records the project `crowd`. The caller's `page` watches the console."""

    def fact(name):
        return page.locator(".episode-heading dl > div").filter(has=page.get_by_text(name, exact=True)).locator("dd")

    record_crowd(grpc_url)
    page.goto(f"{http_url}/#/run?project=crowd&run=crowd")
    page.get_by_role("link", name="Episodes", exact=True).click()
    page.get_by_role("link", name="#0").click()
    expect(page.locator(".agent h3")).to_have_text([f"prey_{number}" for number in range(12)])
    expect(page.locator(".others")).to_contain_text("188 other agents")
    expect(page.get_by_role("navigation", name="Episodes of this stream").get_by_role("link")).to_have_count(0)

    # Its lives have 57 steps each, and the third is from 116 to 172.
    page.get_by_label("Agent or team").fill("prey_17")
    expect(page.locator(".lives td.name")).to_have_text(["prey_17"] * 5)
    page.locator(".lives tr").filter(has_text="116 to 172").get_by_role("link").click()
    slider, shown, output = page.get_by_role("slider"), page.locator(".agent code"), page.locator("output")
    expect(shown).to_have_text(["17116", "116", "3", "17.0"])
    expect(page.locator(".agent h3")).to_have_text(["prey_17"])
    expect(fact("Return")).to_have_text("171")
    assert [slider.get_attribute(end) for end in ("min", "max")] == ["116", "173"]

    slider.fill("170")
    expect(page.locator(".compared b")).to_have_text(["17", "5.25"])
    expect(page.locator(".value-notes")).to_have_text("The discount 0.5 is gamma in the run's config.")
    page.get_by_label("Discount").fill("1")
    expect(page.locator(".compared b")).to_have_text(["17", "9"])
    page.get_by_label("Discount").fill("2")
    expect(page.locator(".value-notes")).to_contain_text("A discount is a number from 0 to 1")

    slider.fill("160")
    page.get_by_label("Speed").select_option("60")
    page.get_by_role("button", name="Play").click()
    expect(output).to_have_text(f"end / {STEPS}")
    expect(shown).to_have_text(["17173"])
    expect(page.locator(".traces b")).to_have_text(["\N{EN DASH}", "171", "\N{EN DASH}", "17173"])

    page.get_by_role("link", name="Later life").click()
    expect(shown).to_have_text(["17174", "174", "4", "17.0"])
    page.get_by_label("Play the whole episode").check()
    expect(slider).to_have_attribute("min", "0")
    expect(page.locator(".agent")).to_have_count(12)
    expect(page.locator(".agent.chosen code").first).to_have_text("17174")
