const svg = element.querySelector("svg"), sizeSlider = element.querySelector("input");
const updateValue = fields => props.value = {...props.value, ...fields};
function addPoint({clientX, clientY}, {width, points}, previousStrokes) {
    const {x, y} = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    updateValue({strokes: [...previousStrokes, {width, points: [...points, [Math.round(x), Math.round(y)]]}]});
}
function commitStrokes(strokes) {
    updateValue({strokes});
    trigger("input");
}
svg.onpointerdown = event => {
    if (!event.isPrimary || event.button) return;  // ignore secondary touches and mouse buttons
    event.preventDefault();
    svg.setPointerCapture(event.pointerId);
    addPoint(event, {width: sizeSlider.value / 100 * props.value.width, points: []}, props.value.strokes);
};
svg.onpointermove = event => {
    const {strokes} = props.value;
    if (!event.isPrimary || !svg.hasPointerCapture(event.pointerId)) return;
    addPoint(event, strokes.at(-1), strokes.slice(0, -1));
};
svg.onlostpointercapture = () => commitStrokes(props.value.strokes);
sizeSlider.oninput = () => updateValue({brushSize: sizeSlider.value});
element.querySelector("[name=undo]").onclick = () => {
    const {strokes, clearedStrokes = []} = props.value;
    if (!strokes.length) updateValue({clearedStrokes: []});
    commitStrokes(strokes.length ? strokes.slice(0, -1) : clearedStrokes);
};
element.querySelector("[name=clear]").onclick = () => {
    if (props.value.strokes.length) updateValue({clearedStrokes: props.value.strokes});  // for Undo
    commitStrokes([]);
};
