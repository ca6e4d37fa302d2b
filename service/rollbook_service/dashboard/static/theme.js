// Light or dark: as the system is, unless the button has said otherwise.

const SERIES = {
  light: ["#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#7c3aed", "#65a30d", "#64748b"],
  dark: ["#60a5fa", "#fb923c", "#34d399", "#e879f9", "#facc15", "#22d3ee", "#f87171", "#a78bfa", "#a3e635", "#94a3b8"],
};
const CHART = { light: { text: "#5b6472", grid: "#e8ebef" }, dark: { text: "#9aa4b2", grid: "#262c36" } };
const STORED = "rollbook-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export const COLOURS = SERIES.light.length;
export const theme = () => document.documentElement.dataset.theme;
export const seriesColour = (index) => SERIES[theme()][index % COLOURS];
export const chartColours = () => CHART[theme()];

export function setUpTheme(button, onChange) {
  const ofSystem = () => (system.matches ? "dark" : "light");
  const other = () => (theme() === "dark" ? "light" : "dark");
  const apply = (name) => {
    document.documentElement.dataset.theme = name in SERIES ? name : ofSystem();
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  };
  apply(withStorage((storage) => storage.getItem(STORED)));
  button.onclick = () => {
    apply(other());
    withStorage((storage) => (theme() === ofSystem() ? storage.removeItem(STORED) : storage.setItem(STORED, theme())));
    onChange();
  };
  system.onchange = () => {
    apply(withStorage((storage) => storage.getItem(STORED)));
    onChange();
  };
}

/** A browser may be set to refuse storage, and the choice then lasts until the page is closed. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}
