"use strict";
// Each page's own script follows, and has `draw(test)`.

const charts = (async () => {
  const packed = Uint8Array.from(atob(document.getElementById("charts").textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
})();

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text ?? "";
  return element;
}

const tests = [...document.querySelectorAll("details.test")];
for (const test of tests) {
  test.addEventListener("toggle", () => draw(test));
  if (test.open) draw(test);
}

function openLinked() {
  const test = document.getElementById(location.hash.slice(1));
  if (test) test.open = true;
}
addEventListener("hashchange", openLinked);
openLinked();

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const test of tests) {
    test.querySelector(".charts").replaceChildren();
    if (test.open) draw(test);
  }
});
